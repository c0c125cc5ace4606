import sys

from safeq.cli import main

sys.exit(main())
