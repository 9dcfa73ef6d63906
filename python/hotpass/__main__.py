import sys

from hotpass._commands.main import main

sys.exit(main())
