"""One short module for each command. Each imports torch only when it runs."""
