"""Reading and checking users' settings: `config.json`, `input.json`, mapping files and policies."""
