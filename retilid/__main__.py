from retilid.cli import main

main()
