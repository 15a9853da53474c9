"""Pages and tables about runs, and the human study."""
