from ibpy.cli import main

main()
