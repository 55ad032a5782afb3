"""Is memory growing, what holds it, and when will it run out?"""
