"""Tables that mindstudio-probe wrote: rebuilt from their cells, and judged by the same diagnosis as dumps."""
