"""`python -m relive.training.cli` is the `relive` command."""

import sys

from . import main

sys.exit(main())
