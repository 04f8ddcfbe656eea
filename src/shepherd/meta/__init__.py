"""Meta-agents. They use only what `shepherd` exports, so each is an example of how to write your own."""

from shepherd.meta.attempts import best_of, retry
from shepherd.meta.edits import Brief, Edit, NewTask
from shepherd.meta.fork_points import at_random, by_agent, by_entropy
from shepherd.meta.optimizer import optimize
from shepherd.meta.policies import Decision, Situation, rules
from shepherd.meta.rollout import rollouts
from shepherd.meta.shortening import shorten
from shepherd.meta.supervisor import supervise
from shepherd.meta.training_data import samples, write_samples
from shepherd.meta.trees import Problem, Rollout, Tree, avg_at_k

__all__ = [
    "Brief", "Decision", "Edit", "NewTask", "Problem", "Rollout", "Situation",
    "Tree", "at_random", "avg_at_k", "best_of", "by_agent", "by_entropy", "optimize", "retry", "rollouts", "rules",
    "samples", "shorten", "supervise", "write_samples",
]  # fmt: skip
