from cosmo_deerflow.cli.main import main

main()
