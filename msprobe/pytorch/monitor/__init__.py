"""The function `monitor`, and the import paths of mindstudio-probe's monitor."""
