"""The paper's bounds and constructions. docs/theory.md derives them."""
