import ast
import operator

_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def calculator(expression: str) -> str:
    """Works out a sum.

    Args:
        expression: Numbers, brackets and + - * /.
    """
    return f"{_evaluate_node(ast.parse(expression.strip(), mode='eval').body):.12g}"


def _evaluate_node(node: ast.expr) -> float:
    """Evaluate an arithmetic syntax tree. `eval` would be unsafe, as the model writes the expression."""
    match node:
        case ast.Constant(int(number) | float(number)):
            return number
        case ast.UnaryOp(ast.USub(), operand):
            return -_evaluate_node(operand)
        case ast.BinOp(left, operation, right) if type(operation) in _OPERATORS:
            return _OPERATORS[type(operation)](_evaluate_node(left), _evaluate_node(right))
    raise ValueError("use only numbers, brackets and + - * /")
