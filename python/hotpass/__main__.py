import sys

from hotpass._cli import main

sys.exit(main())
