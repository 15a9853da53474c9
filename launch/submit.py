"""The same as `cafegan submit`."""

import sys

from cafegan.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["submit", *sys.argv[1:]]))
