"""Shrink a problem that has no answer to the few checks that clash."""

from __future__ import annotations

from dsenv.stack.problem import Problem


def smallest_clash(problem: Problem) -> Problem:
    """Return the problem with only the checks that it takes to have no answer.

    Whole givens go first, then single rules.
    """
    # CPU builds would add a sentence to every refusal. They matter only if nothing else was asked for.
    with_cuda = problem.among("torch", [torch for torch in problem.torches if torch.cuda])
    pins = [check for check in problem.checks if check.is_pin]
    if problem.target.gpus and with_cuda.with_checks(pins).any_answer():
        problem = with_cuda
    for given in reversed(problem.givens):
        if not problem.without(given).any_answer():
            problem = problem.without(given)
    for check in reversed(problem.checks):
        if not problem.without_check(check).any_answer():
            problem = problem.without_check(check)
    return problem


def broken_rule_sentences(clash: Problem) -> list[str]:
    """Return a sentence for each rule of a smallest clash, about the best stack that only this rule forbids."""
    sentences = []
    for check in clash.checks:
        if check.explain and (example := clash.without_check(check).any_answer()):
            sentences.append(check.explain(example))
    return list(dict.fromkeys(sentences))
