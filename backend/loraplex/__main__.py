from loraplex.launch.cli import main

raise SystemExit(main())
