"""`python -m sharktank_like COMMAND`."""

import sys

from sharktank_like.tools.cli import main

sys.exit(main())
