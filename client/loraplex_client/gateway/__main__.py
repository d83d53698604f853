from loraplex_client.gateway.command import main

raise SystemExit(main())
