"""An import path of mindstudio-probe."""
