import random


class Dice(random.Random):
    def chance(self, probability):
        return self.random() < probability

    def pick(self, *options):
        return self.choice(options)

    def some(self, options, fewest=1, most=2):
        """Different ones."""
        options = list(options)
        return self.sample(options, min(len(options), self.randint(fewest, most)))

    def several(self, make, fewest=1, most=2):
        return [make() for _ in range(self.randint(fewest, most))]

    def maybe(self, probability, **fields):
        """Each field is kept or left out on its own."""
        return {key: value for key, value in fields.items() if self.chance(probability)}
