from tests.api.backend.conftest import fresh, inductor

__all__ = ["fresh", "inductor"]
