"""`python -m fusion`."""

import sys

from fusion.cli.commands import main

sys.exit(main())
