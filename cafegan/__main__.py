from cafegan.cli.main import main

raise SystemExit(main())
