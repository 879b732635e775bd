from dsenv.cli.main import main

main()
