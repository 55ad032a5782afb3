"""ResumeHook's work in a Runner."""
