"""JSON: `records` finds and parses objects, `types` infers columns, and `jsonl` uses both."""
