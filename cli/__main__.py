"""`python -m corepair.cli`."""

import sys

from corepair.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
