"""The forced-choice human study."""
