from draftline_server.worker.messages import Stepped
from draftline_server.worker.reporter import Reporter
from support.running import engine_for, request_for


def test_on_a_gpu_only_the_first_and_last_tokens_go_out_before_the_next_launch(tiny):
    engine, sent, at_once = engine_for(tiny, speculation="off"), [], []
    reporter = Reporter(sent.append, is_asynchronous=True)
    engine.add(0, request_for([5, 6, 7], 4, ignore_eos=True))
    while engine.has_work:
        reporter.add(message := Stepped(engine.step(reporter.flush), engine.stats(), 0, 0), engine.has_work)
        at_once.append(sent[-1] is message)
    assert at_once == [True, False, False, True]
    assert [message.updates[0].usage.output_tokens for message in sent] == [1, 2, 3, 4]
