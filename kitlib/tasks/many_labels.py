from kitlib.tasks.wide import NOTE, applies

__all__ = ["NOTE", "applies"]
