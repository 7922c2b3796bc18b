"""What the lessons need beyond the method: explorers, exercises, experiments and copies for learners."""
