"""The handler of each kind of request.

A handler takes a `RequestContext` and returns the content of the reply, or raises a `StokerError`.
Handlers are called in the order of their client's messages. One that returns a coroutine goes on as
a task, so that it delays no other request.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from stoker_engine.server.context import RequestContext
from stoker_engine.server.handlers import answers, conversation, generation, models, worker
from stoker_protocol import messages as m


class Handler(NamedTuple):
    """A handler function, and how the dispatcher treats its requests."""

    run: Callable[[RequestContext[Any]], object]
    queued: bool = False
    """It takes time, so it counts against limits, can be interrupted and is refused in a drain."""
    has_effects: bool = False
    """Running it twice would change the result, so a repeat gets the stored reply."""
    admin_only: bool = False
    """It reaches other clients' work, so a remote client needs an operator's key."""


HANDLERS: dict[type[m.Request], Handler] = {
    m.ChatStreamInit: Handler(generation.open_stream, queued=True),
    m.CompletionStreamInit: Handler(generation.open_stream, queued=True),
    m.ChatNonStreaming: Handler(generation.complete, queued=True),
    m.CompletionNonStreaming: Handler(generation.complete, queued=True),
    m.NextChunk: Handler(generation.pull_chunks),
    m.ChatStreamNextChunk: Handler(generation.pull_one_chunk),
    m.CompletionStreamNextChunk: Handler(generation.pull_one_chunk),
    m.InterruptGenerate: Handler(generation.interrupt),
    m.CloseStream: Handler(generation.close_stream),
    m.CompletionStreamReturn: Handler(generation.close_stream),
    m.ListAnswers: Handler(answers.list_answers, queued=True),
    m.GetAnswer: Handler(answers.describe, queued=True),
    m.RecoverAnswer: Handler(answers.recover, queued=True),
    m.AttachInit: Handler(answers.attach, queued=True),
    m.CancelAnswer: Handler(answers.cancel, queued=True),
    m.DeleteAnswer: Handler(answers.delete, queued=True, has_effects=True),
    m.Embed: Handler(generation.embed, queued=True),
    m.Rerank: Handler(generation.rerank, queued=True),
    m.Tokenize: Handler(generation.tokenize, queued=True),
    m.Detokenize: Handler(generation.detokenize, queued=True),
    m.Generate: Handler(conversation.generate, queued=True, has_effects=True),
    m.ForwardTokensAndSample: Handler(conversation.forward, queued=True, has_effects=True),
    m.ResetChat: Handler(conversation.reset_chat, has_effects=True),
    m.GetMessage: Handler(conversation.get_message),
    m.RuntimeStatsText: Handler(conversation.get_stats_text),
    m.Reload: Handler(models.reload, queued=True),
    m.Unload: Handler(models.unload),
    m.SetAppConfig: Handler(models.set_catalogue),
    m.ListModels: Handler(models.list_models, queued=True),
    m.DescribeModel: Handler(models.describe_model, queued=True),
    m.PullModel: Handler(models.pull_model, queued=True),
    m.DeleteModel: Handler(models.delete_model, queued=True, has_effects=True),
    m.EvictModel: Handler(models.evict_model, admin_only=True),
    m.KeepAlive: Handler(worker.keep_alive),
    m.CloseClient: Handler(worker.close_client),
    m.SetLogLevel: Handler(worker.set_log_level),
    m.GetStatus: Handler(worker.get_status),
    m.GetGpuVendor: Handler(worker.get_gpu_vendor),
    m.GetMaxBufferSize: Handler(worker.get_max_buffer_size),
    m.CustomRequest: Handler(worker.call_plugin, queued=True, has_effects=True),
    m.ListRequests: Handler(worker.list_requests, admin_only=True),
    m.CancelRequest: Handler(worker.cancel_request, admin_only=True),
    m.SuspendWorker: Handler(worker.suspend, admin_only=True),
    m.HoldSuspension: Handler(worker.hold_suspension, admin_only=True),
    m.ResumeWorker: Handler(worker.resume, admin_only=True),
}
