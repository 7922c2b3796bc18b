"""Python runs this at the start of every process that the tests launch.

Importing torch makes a million lasting objects, and the garbage collector spends seconds of each process
going over them again and again.
"""

import gc
import sys

gc.set_threshold(100_000)

# jsonschema would spend over a second on this optional grammar of IRIs, which notebooks do not use.
sys.modules["rfc3987_syntax"] = None
