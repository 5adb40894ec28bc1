"""Turns rows of two numbers into questions."""

import random


def with_choices(rows):
    def add(row):
        total = row["a"] + row["b"]
        right = row["a"] % 4
        return {
            "choices": [str(total + 7 * (place - right)) for place in range(4)],
            "right": right,
            "total": str(total),
        }

    return rows.map(add)


def shuffled(rows):
    """As in GPQA, every call shuffles anew."""

    def shuffle(row):
        choices = random.sample(row["choices"], 4)
        return {"choices": choices, "right": choices.index(row["total"])}

    return with_choices(rows).map(shuffle, load_from_cache_file=False)


def shuffled_and_cached(rows):
    def shuffle(row):
        choices = random.sample(row["choices"], 4)
        return {"choices": choices, "right": choices.index(row["total"])}

    return with_choices(rows).map(shuffle)


def story(row):
    return " ".join(f"Then {n} and {row['a']} made {n + row['a']}." for n in range(row["b"]))


def either(row):
    return [f"{choice} is what {row['a']} and {row['b']}" for choice in row["choices"][:2]]


def first_or_second(row):
    return row["right"] % 2
