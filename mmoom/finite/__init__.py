"""Is it finite, and where did it stop being so?"""
