"""The names that `gateway` exports."""

from gateway.app import Gateway as Gateway
from gateway.config.values import ConfigError as ConfigError
from gateway.exchange.call import Call as Call
from gateway.exchange.faults import Fault as Fault
from gateway.exchange.outcome import Outcome as Outcome
from gateway.exchange.ports import Handler as Handler
from gateway.exchange.question import Channel as Channel
from gateway.exchange.question import Question as Question
from gateway.pipeline import Stage as Stage
