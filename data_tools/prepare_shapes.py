"""The same as `cafegan prepare shapes`."""

import sys

from cafegan.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["prepare", "shapes", *sys.argv[1:]]))
