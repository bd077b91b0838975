from wholebatch._cli.main import main

raise SystemExit(main())
