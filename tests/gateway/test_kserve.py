"""Triton's own client."""

import json
import queue

import numpy as np
import pytest

triton = pytest.importorskip("tritonclient.grpc")


@pytest.fixture
def client(scripted):
    with triton.InferenceServerClient(scripted.grpc_address) as opened:
        yield opened


@pytest.fixture
def model(scripted_model):
    return str(scripted_model)


def tensors(**values):
    made = []
    for name, value in values.items():
        kinds = {bool: ("BOOL", bool), int: ("INT32", np.int32), float: ("FP32", np.float32)}
        datatype, dtype = kinds.get(type(value), ("BYTES", object))
        value = json.dumps(value) if isinstance(value, dict) else value
        made.append(
            triton.InferInput(name, [1], datatype).set_data_from_numpy(np.array([value], dtype))
        )
    return made


def stream(client, model, **requests):
    """Sends them all on one stream. Gives each one's texts, or its error."""
    arrivals, answers = queue.Queue(), {name: [] for name in requests}
    client.start_stream(lambda result, error: arrivals.put(error or result))
    for name, values in requests.items():
        client.async_stream_infer(model, tensors(**values), request_id=name)
    client.stop_stream()
    errors, finished = [], set()
    while not arrivals.empty():
        if isinstance(result := arrivals.get(), Exception):
            errors.append(result.message())
            continue
        response = result.get_response()
        assert response.id not in finished
        assert "triton_final_response" in response.parameters
        answers[response.id] += [text.decode() for text in result.as_numpy("text_output")]
        if response.parameters["triton_final_response"].bool_param:
            finished.add(response.id)
    assert finished == {name for name, texts in answers.items() if texts}
    return answers, errors


def test_metadata_and_config(client, model):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert (client.is_model_ready(model), client.is_model_ready("other")) == (True, False)
    assert client.get_server_metadata().name == "kvrelay"
    text_input = client.get_model_metadata(model).inputs[0]
    assert (text_input.name, text_input.datatype, text_input.shape) == ("text_input", "BYTES", [1])
    config = client.get_model_config(model, as_json=True)["config"]
    assert config["model_transaction_policy"] == {"decoupled": True}
    assert "max_batch_size" not in config
    assert {"name": "stream", "data_type": "TYPE_BOOL", "dims": ["1"], "optional": True} in config[
        "input"
    ]
    assert config["output"][0] == {
        "name": "text_output",
        "data_type": "TYPE_STRING",
        "dims": ["-1"],
    }
    with pytest.raises(triton.InferenceServerException, match="NOT_FOUND"):
        client.get_model_metadata("other")


def test_several_requests_on_one_stream_where_an_error_ends_only_its_own(client, model):
    greedy = {"temperature": "0", "max_tokens": "3"}
    answers, errors = stream(
        client,
        model,
        streamed={"text_input": "z", "stream": True, "sampling_parameters": greedy},
        broken={"text_input": b"\xff"},
        whole={"text_input": "z", "sampling_parameters": greedy | {"n": 2}},
        wrong={"text_input": "z", "temperature": float("nan")},
        bare={"text_input": "$", "exclude_input_in_output": True, "max_tokens": 4, "top_k": 1},
        held={"text_input": "z", "sampling_parameters": {"structured_outputs": {"regex": "hi"}}},
        quoted={"text_input": "z", "structured_outputs": {"regex": "ho"}, "return_logprobs": False},
        stopped={"text_input": "z", "stop_token_ids": ord("b"), "top_k": 1},
    )
    assert answers == {
        "streamed": ["a", "b", "c"],
        "whole": ["zabc", "zabc"],
        "bare": ["€a"],
        "held": ["zhi"],
        "quoted": ["zho"],
        "stopped": ["za"],
        "broken": [],
        "wrong": [],
    }
    assert errors[0] == "text_input is not text in UTF-8"
    assert errors[1].startswith("temperature is nan")


def test_unknown_parameters_and_tensors_are_ignored_unless_they_matter(client, model):
    greedy = {"temperature": 0, "max_tokens": 2, "best_of": "1", "stop": "", "trace_tag": "a"}
    inputs = tensors(text_input="z", sampling_parameters=greedy, team="b")
    result = client.infer(model, inputs, parameters={"cost_centre": 7})
    assert result.as_numpy("text_output").tolist() == [b"zab"]
    for inputs, parameters, message in [
        ({"text_inpt": "z"}, {}, "did you mean text_input"),
        ({"text_input": "z"}, {"temprature": 0}, "did you mean temperature"),
        ({"text_input": "z"}, {"stream": True}, "stream is an input tensor"),
        ({"text_input": "z", "sampling_parameters": {"lora_name": "a"}}, {}, "lora_name is not"),
    ]:
        with pytest.raises(triton.InferenceServerException, match=message):
            client.infer(model, tensors(**inputs), parameters=parameters)


def test_a_unary_call_with_parameters_and_extra_outputs(client, model):
    inputs = tensors(text_input=",", return_finish_reason=True, return_num_output_tokens=True)
    result = client.infer(model, inputs, parameters={"temperature": 0.0})
    outputs = ("text_output", "finish_reason", "num_output_tokens")
    assert [result.as_numpy(name).tolist() for name in outputs] == [[b",-."], [b"stop"], [3]]
    with pytest.raises(triton.InferenceServerException, match="logprobs has no output"):
        client.infer(model, inputs, parameters={"logprobs": 0})
    inputs[0].set_shape([2])
    with pytest.raises(triton.InferenceServerException, match="the 2 elements of its shape"):
        client.infer(model, inputs)
