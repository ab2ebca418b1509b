"""`create_optimizer`: a name, a model and a recipe's numbers in, one optimizer out."""

from tf_optim.factory.create import DEFAULT, create_optimizer

__all__ = ["DEFAULT", "create_optimizer"]
