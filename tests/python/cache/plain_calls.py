"""Like `support.Calls`, for the tests of the cache that run without torch."""


class Calls:
    def __init__(self, function, length=4):
        self.function, self.length = function, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)
