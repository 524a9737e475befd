from kitlib.models.optim import default_lr as choose

__all__ = ["choose"]
