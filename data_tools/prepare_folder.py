"""The same as `cafegan prepare folder`."""

import sys

from cafegan.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["prepare", "folder", *sys.argv[1:]]))
