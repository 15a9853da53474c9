"""Pages for people: the report on runs, and the forced-choice study."""
