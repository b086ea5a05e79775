"""Streams of game frames: Atari under random play, and MinAtar under a DQN that is learning."""

from typing import NamedTuple

import numpy as np
import torch
from torch import nn

OPPOSITE = {"LEFT": "RIGHT", "RIGHT": "LEFT", "UP": "DOWN", "DOWN": "UP"}


class Stream(NamedTuple):
    """Step `t` leads from `frames[shown[t]]` to `frames[shown[t] + 1]`."""

    frames: np.ndarray
    shown: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    ended: np.ndarray


def reversal(names: list[str]) -> np.ndarray:
    """For each action, the one with left and right swapped, and up and down, where it exists."""

    def opposite(name: str) -> str:
        parts = [OPPOSITE[word] for word in ("UP", "DOWN", "LEFT", "RIGHT") if word in name]
        return "".join(parts) + "FIRE" * ("FIRE" in name) or name

    return np.array([names.index(opposite(n) if opposite(n) in names else n) for n in names])


class Atari:
    """ALE's v5 settings: four frames a step and sticky actions. Grey frames are 84 x 84."""

    def __init__(self, name: str, seed: int, colour: bool) -> None:
        from ale_py import ALEInterface, LoggerMode, roms

        ALEInterface.setLoggerMode(LoggerMode.Error)
        self.ale, self.colour = ALEInterface(), colour
        self.ale.setInt("random_seed", seed)
        self.ale.setFloat("repeat_action_probability", 0.25)
        self.ale.loadROM(roms.get_rom_path(name))
        self.actions = self.ale.getMinimalActionSet()
        self.reversed = reversal([action.name for action in self.actions])

    def frame(self) -> np.ndarray:
        if self.colour:
            return self.ale.getScreenRGB()
        grey = torch.from_numpy(self.ale.getScreenGrayscale()).float()[None]
        return nn.functional.adaptive_avg_pool2d(grey, 84)[0].byte().numpy()

    def reset(self) -> None:
        self.ale.reset_game()

    def step(self, action: int) -> tuple[float, bool]:
        reward = sum(self.ale.act(self.actions[action]) for _ in range(4))
        return reward, self.ale.game_over()


class MinAtar:
    def __init__(self, name: str, seed: int) -> None:
        from minatar import Environment

        self.game = Environment(name)
        self.game.seed(seed)
        self.actions = self.game.minimal_action_set()
        names = ["NOOP", "LEFT", "UP", "RIGHT", "DOWN", "FIRE"]
        self.reversed = reversal([names[action] for action in self.actions])
        self.frame, self.reset = self.game.state, self.game.reset

    def step(self, action: int) -> tuple[float, bool]:
        return self.game.act(self.actions[action])


class RandomPlayer:
    """Uniform at first. Once restarted it favours some actions, and holds each for a while."""

    def __init__(self, actions: int, seed: int) -> None:
        self.rng, self.actions = np.random.default_rng(seed), actions
        self.chances, self.hold, self.last = np.full(actions, 1 / actions), 0.0, 0

    def restart(self) -> None:
        self.chances, self.hold = self.rng.dirichlet(np.ones(self.actions)), 0.8

    def act(self, frame: np.ndarray) -> int:
        if self.rng.random() >= self.hold:
            self.last = int(self.rng.choice(self.actions, p=self.chances))
        return self.last

    def learn(self, stream: Stream, steps: int) -> None:
        pass


class Learner:
    """A small DQN with uniform replay. Epsilon falls to 0.05 over 10,000 steps."""

    def __init__(self, actions: int, inputs: int, seed: int) -> None:
        self.rng, self.actions, self.inputs = np.random.default_rng(seed), actions, inputs
        self.epsilon = 1.0
        torch.manual_seed(seed)
        self.restart()

    def restart(self) -> None:
        self.values, self.target = (
            nn.Sequential(
                nn.Flatten(), nn.Linear(self.inputs, 64), nn.ReLU(), nn.Linear(64, self.actions)
            )
            for _ in range(2)
        )
        self.optimiser = torch.optim.Adam(self.values.parameters(), 1e-3, fused=True)

    @torch.no_grad()
    def act(self, frame: np.ndarray) -> int:
        self.epsilon = max(self.epsilon - 1e-4, 0.05)
        if self.rng.random() < self.epsilon:
            return int(self.rng.integers(self.actions))
        return int(self.values(torch.from_numpy(frame).float()[None]).argmax())

    def learn(self, stream: Stream, steps: int) -> None:
        if steps % 400 == 0:
            self.target.load_state_dict(self.values.state_dict())
        if steps % 4:
            return
        rows = self.rng.integers(steps, size=64)
        now, after = (
            torch.from_numpy(stream.frames[stream.shown[rows] + i]).float() for i in (0, 1)
        )
        action, reward, ended = (torch.from_numpy(column[rows]) for column in stream[2:])
        with torch.no_grad():
            target = reward + 0.95 * ~ended * self.target(after).amax(1)
        loss = nn.functional.smooth_l1_loss(self.values(now)[range(len(rows)), action], target)
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()


def play(
    game: Atari | MinAtar, player: RandomPlayer | Learner, phases: list[tuple[str, int]]
) -> Stream:
    """Play phases of so many steps: "same", "reversed", or "restart" with a new player."""
    total = sum(steps for _, steps in phases)
    game.reset()
    first = game.frame()
    frames = np.zeros((2 * total + 1, *first.shape), first.dtype)
    stream = Stream(frames, *(np.zeros(total, kind) for kind in (int, int, np.float32, bool)))
    frames[0], shown, t = first, 0, 0
    for phase, steps in phases:
        if phase == "restart":
            player.restart()
        for _ in range(steps):
            action = player.act(frames[shown])
            reward, ended = game.step(game.reversed[action] if phase == "reversed" else action)
            stream.shown[t], stream.action[t], stream.reward[t] = shown, action, reward
            stream.ended[t], frames[shown + 1] = ended, game.frame()
            shown, t = shown + 1, t + 1
            if ended:
                game.reset()
                shown += 1
                frames[shown] = game.frame()
            player.learn(stream, t)
    return stream._replace(frames=frames[: shown + 1])
