from kernelarc.cli.main import main

main()
