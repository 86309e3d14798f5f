"""The import paths that users of the original know. None of them imports MindSpore."""
