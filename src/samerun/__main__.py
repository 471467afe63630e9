"""`python -m samerun` is the `samerun` command."""

import sys

from samerun._cli import main

if __name__ == "__main__":
    sys.exit(main())
