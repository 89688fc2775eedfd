"""An emulated Moore Threads card, and the tests that only MUSA needs. docs/musa.md explains it."""
