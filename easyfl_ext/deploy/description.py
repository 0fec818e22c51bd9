"""What a site tells of its problem and its model, and what a server makes of that."""

import json
import os
from dataclasses import asdict, replace

from omegaconf import DictConfig

from easyfl_ext.client.base import BaseClient
from easyfl_ext.config.resolve import CORE_KEYS, as_tree
from easyfl_ext.config.settings import flatten
from easyfl_ext.datasets.readers import text
from easyfl_ext.deploy.protocol import Description, ModelFacts, Problem, TaskFacts, printable
from easyfl_ext.deploy.server_keys import split, without_texts
from easyfl_ext.inspection import overrides
from easyfl_ext.messages import MessageError, parsed
from easyfl_ext.planning.plan import RunPlan
from easyfl_ext.storage.files import json_ready
from easyfl_ext.tasks import Objective
from easyfl_ext.tasks.scores import Score, find_score
from easyfl_ext.tasks.task import KINDS, REGRESSION
from easyfl_ext.types import Tree
from easyfl_ext.weights import Weights, named_tensors


def describe(plan: RunPlan, settings: Tree) -> Description:
    conf, objective = plan.conf, plan.objective
    tasks = {
        name: TaskFacts(
            task.kind,
            task.classifies,
            [metric for metric, function in task.metrics.items() if isinstance(function, Score)],
            dict(task.directions),
        )
        for name, task in objective.tasks.items()
    }
    used = flatten(split(as_tree(conf))[0])
    filled_in = {key: used[key] for key in open_keys(settings) if used.get(key) is not None}
    # A table's categories and the classes are agreed on, whatever they look like.
    extra = json_ready(plan.spec.extra)
    extra |= {key: _without_paths(value) for key, value in extra.items() if key not in ("table", "classes")}
    spec = replace(plan.spec, extra=extra)
    problem = Problem(spec, plan.data.is_fitted, tasks, objective.weights, objective.items, filled_in)
    return Description(conf.data.dataset, problem, model_facts(plan), sorted({*plan.frozen.initial.values()}))


def _without_paths(value: object) -> object:
    if isinstance(value, dict):
        return {key: _without_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_paths, value))
    return "" if isinstance(value, str) and os.path.isabs(value) and os.path.exists(value) else value


def open_keys(settings: Tree) -> list[str]:
    """The keys of algorithms' sections that have no value."""
    closed = (*CORE_KEYS, "privacy")
    return [key for key, value in flatten(settings).items() if value is None and key.partition(".")[0] not in closed]


def model_facts(plan: RunPlan) -> ModelFacts:
    model, cls = plan.model, plan.client_class
    return ModelFacts(
        plan.conf.model,
        _arguments(plan.conf),
        kinds_of(named_tensors(model)),
        sorted(cls.local_keys(model, plan.client_conf)),
        bool(overrides(cls, BaseClient, "personalize")),
    )


def _arguments(conf: DictConfig) -> Tree:
    # A pretrained model's name may be a folder at one site and the hub's at another. Its tensors are compared.
    return {
        key: without_texts(value) for key, value in json_ready(as_tree(conf)["model_args"]).items() if key != "name"
    }


def kinds_of(tensors: Weights) -> dict[str, str]:
    return {name: f"{str(own.dtype).removeprefix('torch.')} {tuple(own.shape)}" for name, own in tensors.items()}


def first_difference(ours: Tree, theirs: Tree) -> str:
    """In words, from the side of `ours`. Empty if there is none."""
    key = next((key for key in {**ours, **theirs} if ours.get(key) != theirs.get(key)), None)
    return "" if key is None else f"'{key}' is {theirs.get(key, 'absent')} in place of {ours.get(key, 'absent')}"


def objective_of(problem: Problem) -> Objective:
    """It combines the sites' figures. The losses that they train on stay with them."""
    tasks = {
        name: replace(
            KINDS.get(facts.kind, REGRESSION),
            metrics={metric: score for metric in facts.scores if (score := find_score(metric))},
            kind=facts.kind,
            classifies=facts.classifies,
            directions=facts.directions,
        )
        for name, facts in problem.tasks.items()
    }
    return Objective(tasks, problem.task_weights, problem.answer_items)


def problem_of(description: Description) -> Tree:
    problem = asdict(description.problem)
    extra = problem["spec"].pop("extra")
    # A tokenizer may lie in another folder at each site, and a table be saved in another code page.
    problem["spec"] |= {"classes": extra.get("classes"), "extra": without_texts(extra)}
    own = (f"spec.extra.{text.EXTRA_KEY}.{key}" for key in ("longest", "highest_id"))
    passed = ("spec.input_shape", *own) if text.EXTRA_KEY in extra else ("spec.extra.table.code_page",)
    return {key: value for key, value in flatten(problem).items() if key not in passed and value != ""}


def model_difference(own: ModelFacts, other: ModelFacts) -> str:
    def named(facts: ModelFacts) -> Tree:
        arguments = {key: value for key, value in facts.arguments.items() if key != "revision"}
        return flatten({"model": facts.name if own.name and other.name else "", "model_args": arguments})

    if difference := first_difference(named(own), named(other)) or first_difference(own.tensors, other.tensors):
        return f"{printable(difference)}. Give the server and every site the same model and model_args."
    if (own.local, own.personalizes) != (other.local, other.personalizes):
        return "its client keeps other parts personal. Register the same client at the server, with --import FILE.py."
    return ""


def require_like(agreed: Description, own: Description) -> None:
    """For a site that the server has not compared with the others at the start."""
    own = parsed(Description, json.loads(json.dumps(asdict(own))))
    difference = first_difference(problem_of(agreed), problem_of(own)) or model_difference(agreed.model, own.model)
    if difference:
        raise MessageError(f"the site differs from those that began the run: {difference.rstrip('.')}")
