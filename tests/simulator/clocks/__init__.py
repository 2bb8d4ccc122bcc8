"""The plain plans, while the journal's clock steps and each process reads it with an error of its own.

The service and the checks keep true time. The processes run the real `Clock` and `ServerClock` on simulated machines.
"""

from .mutants import MUTANTS as MUTANTS
from .world import World as World
