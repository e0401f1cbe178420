import sys

from normc.cli import main

sys.exit(main())
