"""`SingleSave` and `SingleComparator`: tensors that a script saves by name, in mindstudio-probe's folders."""
