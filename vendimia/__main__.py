from vendimia.cli import main

main()
